"""Reading and writing images, masks, class tables, checkpoints and result folders."""
