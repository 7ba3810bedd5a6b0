"""What runs in a job: a program for each library, started once for each of the job's members."""
