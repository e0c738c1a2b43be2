from experiments.benchmarks.gpu.benchmark import main

if __name__ == "__main__":
    main()
