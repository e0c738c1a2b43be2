from experiments.benchmarks.dchag.cost import main

if __name__ == "__main__":
    main()
