"""From one place to another: copy, mirror, repair, import, export, average and compare."""
