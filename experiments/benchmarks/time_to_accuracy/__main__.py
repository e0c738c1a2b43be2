from experiments.benchmarks.time_to_accuracy.benchmark import main

if __name__ == "__main__":
    main()
