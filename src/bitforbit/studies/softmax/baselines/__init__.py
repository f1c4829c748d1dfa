"""The published study's 17 variants, written anew."""
