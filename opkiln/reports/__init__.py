"""Where the time goes: `profile` and `peaks` measure it, `tables` prints it, and `page` and `charts` draw it."""
