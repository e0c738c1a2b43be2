from experiments.benchmarks.round_cost.benchmark import main

if __name__ == "__main__":
    main()
