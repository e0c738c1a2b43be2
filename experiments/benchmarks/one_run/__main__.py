from experiments.benchmarks.one_run.benchmark import main

if __name__ == "__main__":
    main()
