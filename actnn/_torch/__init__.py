"""Every use of a private torch API. One that is missing switches off only its own feature."""
