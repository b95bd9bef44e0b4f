"""From one place to another: copy, mirror, import, export and compare."""
