from experiments.benchmarks.carbon.benchmark import main

if __name__ == "__main__":
    main()
