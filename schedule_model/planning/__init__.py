"""From costs to a plan: layouts, layer partitions, the search, and the files that other programs take."""
