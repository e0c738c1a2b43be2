from experiments.benchmarks.monitor_cost.benchmark import main

if __name__ == "__main__":
    main()
