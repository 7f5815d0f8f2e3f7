"""All that is done to read what earlier releases stored. tests/release holds their files."""
