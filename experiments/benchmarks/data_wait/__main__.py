from experiments.benchmarks.data_wait.benchmark import main

if __name__ == "__main__":
    main()
