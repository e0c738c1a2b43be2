from experiments.benchmarks.churn.benchmark import main

if __name__ == "__main__":
    main()
