"""The folder that an export goes to, and its stop tokens. `gradloom.hf.export` makes the files."""
