"""`select`: choosing what to label next, and writing it for annotation tools. It loads no model."""
