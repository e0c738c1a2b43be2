from experiments.benchmarks.unequal_workers.benchmark import main

if __name__ == "__main__":
    main()
