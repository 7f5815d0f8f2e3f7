"""What the method runs on: data files, images, engines, the sharded policy and run folders."""
