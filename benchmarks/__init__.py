"""What a step costs with bpext and with its peers. Run `make bench`."""
