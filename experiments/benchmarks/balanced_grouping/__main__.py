from experiments.benchmarks.balanced_grouping.benchmark import main

if __name__ == "__main__":
    main()
