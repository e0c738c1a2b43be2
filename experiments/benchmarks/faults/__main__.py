from experiments.benchmarks.faults.benchmark import main

if __name__ == "__main__":
    main()
