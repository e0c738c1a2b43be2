from experiments.benchmarks.simulator_speed.benchmark import main

if __name__ == "__main__":
    main()
