"""What happens to an element's value, for any back end. No layout or loop comes into it."""
