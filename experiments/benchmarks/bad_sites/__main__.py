from experiments.benchmarks.bad_sites.benchmark import main

if __name__ == "__main__":
    main()
