"""Arguments in, one call, an exit status out. Heavy imports wait inside the commands."""
