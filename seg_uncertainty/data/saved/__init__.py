"""What another program saved for the images: probabilities or labels. docs/saved-outputs.md has the rules."""
