"""The commands, each as its options and a function."""
