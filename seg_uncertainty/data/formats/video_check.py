"""Run as a program: decode the video at the first argument.

It prints `declared COUNT RATE` and then `frame` for each one that decodes. FFmpeg reports damage only on
its own standard error, so those lines fall between these. A process of its own can be listened to in this
way, and may crash without harm. It has one thread, because several would mix their lines up.
"""

import sys

import cv2

if __name__ == "__main__":
    capture = cv2.VideoCapture(sys.argv[1], cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    print("declared", capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS), flush=True)
    while capture.grab():
        print("frame", flush=True)
