"""From text files to tokens on disk, and from tokens on disk to each lane's next segment."""
