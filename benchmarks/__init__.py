"""Speed and accuracy, measured beside the peers. Run the modules from the repository root."""
