"""From a row to a chat (`shapes`, `messages`), its text (`template`, `renderer`) and targets (`replies`, `targets`)."""
