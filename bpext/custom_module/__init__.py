"""The modules that BackPACK needs in place of plain operations. bpext works with or without."""
