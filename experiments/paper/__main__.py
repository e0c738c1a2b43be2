from experiments.paper.reproduce import main

if __name__ == "__main__":
    main()
