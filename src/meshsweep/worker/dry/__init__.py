"""The real trainer on fake tensors and a fake process group: any layout, with no GPU."""
