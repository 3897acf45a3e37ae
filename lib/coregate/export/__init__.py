"""What leaves the library: saved models, PEFT adapters and tables of predictions."""
