"""An interpreter of benchdnn command lines: batch files, options, test cases and result lines."""
