from experiments.benchmarks.round_forecast.benchmark import main

if __name__ == "__main__":
    main()
