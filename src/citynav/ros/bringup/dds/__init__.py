"""Setting Fast DDS up: who hears whom, its ports and its shared memory."""
