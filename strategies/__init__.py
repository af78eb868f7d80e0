"""What the server decides."""
