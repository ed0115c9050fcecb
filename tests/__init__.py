"""This is a regular package, since mlforecast installs one of the same name that would win."""
