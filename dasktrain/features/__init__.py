"""From raw tables and text to sparse features."""
