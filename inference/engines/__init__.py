"""What writes the texts: our own search on local weights, or a server. Both stand behind `Engine`."""
