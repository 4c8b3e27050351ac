"""How ranks find each other, and how the launcher learns who lost whom."""
