"""Describes a picture. It needs the `media` extra."""

import argparse
import io

from PIL import Image, ImageDraw

import litert_lm as lm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", nargs="?", help="a picture's file; without one, a road sign is drawn")
parser.add_argument("--question", default="Describe this image.")
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--budget", type=int, help="the most tokens for the image; fewer are quicker, and see less")
args = parser.parse_args()


def road_sign():
    image = Image.new("RGB", (640, 400), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 320, 640, 400), "green")
    draw.rectangle((312, 240, 328, 360), "grey")
    draw.regular_polygon((320, 140, 120), 8, fill="red", outline="white", width=6)
    draw.text((320, 140), "STOP", "white", anchor="mm", font_size=72)
    image.save(file := io.BytesIO(), "PNG")
    return lm.Content.ImageBytes(file.getvalue())


picture = lm.Content.ImageFile(args.image) if args.image else road_sign()
with lm.Engine(args.model) as engine, engine.create_conversation(visual_token_budget=args.budget) as chat:
    for chunk in chat.send_message_async(lm.Contents.of(picture, args.question), max_output_tokens=100):
        print(chunk, end="", flush=True)
    print()
