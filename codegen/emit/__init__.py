"""From lowered functions to the files of a module: header, driver, constants and manifest."""
