from experiments.benchmarks.autotune.benchmark import main

if __name__ == "__main__":
    main()
