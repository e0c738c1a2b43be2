from experiments.benchmarks.outer_rate.benchmark import main

if __name__ == "__main__":
    main()
