"""How ranks find each other, stay in step and report failures."""
