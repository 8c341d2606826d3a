from lean_trainer.cli import main

main()
