"""Reading one sample at a time: what lies behind `DataLoader`."""
