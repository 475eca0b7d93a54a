"""Fields that are stored as image or sound files, and decoded as their batch is made."""
