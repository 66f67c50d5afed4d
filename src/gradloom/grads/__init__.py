"""Where weight gradients go: the ledger and the layers that write into it."""
