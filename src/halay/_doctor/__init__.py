"""`halay doctor`: visits hosts as a job would, and says what would stop one."""
